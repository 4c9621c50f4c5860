---
# awx import --conf.format yaml < awx/resources.yml

# Set these. The organization and the inventory must exist already.
settings:
  - &organization {type: organization, name: Default}
  - &inventory {type: inventory, name: GPU nodes, organization: *organization}
  - &limit gpu-nodes
  - &repository https://git.example.com/fleetops/vllm.git
  - &branch main
  - &image registry.example.com/fleetops/vllm-ee:latest
  # For a private repository or registry: create the credential in AWX, delete the {}, and uncomment the lines below it.
  - &repository_access
    {}
    # credential:
    #   type: credential
    #   name: vLLM repository
    #   organization: *organization
    #   credential_type: {type: credential_type, name: Source Control, kind: scm}
  - &image_access
    {}
    # credential:
    #   type: credential
    #   name: vLLM registry
    #   organization: *organization
    #   credential_type: {type: credential_type, name: Container Registry, kind: registry}

# `awx import` ignores this key and the one above.
shared:
  - &environment {type: execution_environment, name: vLLM}
  - &project {type: project, name: vLLM, organization: *organization}
  - &workflow {type: workflow_job_template, name: vLLM approved deploy, organization: *organization}
  - &unlimited_job
    project: *project
    inventory: *inventory
    execution_environment: *environment
    ask_limit_on_launch: true
    become_enabled: true
    forks: 50
    # Each slice would have its own canaries, label and failure budget.
    job_slice_count: 1
    # A cached outcome or answer would reach the next job.
    use_fact_cache: false
    allow_simultaneous: false
  - &job {<<: *unlimited_job, limit: *limit}

  # Surveys have no boolean type, and every answer arrives as a string.
  - &text {type: text, required: false, default: "", min: 0, max: 255}
  - &choice {type: multiplechoice, required: true, choices: ["false", "true"]}
  - &payload_ref
    <<: *text
    variable: vllm_survey_payload_ref
    question_name: Payload ref
    question_description: A branch, tag or commit of the git payload. Empty takes the inventory's.
  - &label
    <<: *text
    variable: vllm_survey_label
    question_name: Label
    question_description: This deploy's name, by which a rollback can return to it. Empty takes the time.
  - &reason
    <<: *text
    variable: vllm_survey_reason
    question_name: Reason
    question_description: Why, for the history and for status.
  - &batch_size
    <<: *text
    variable: vllm_survey_batch_size
    question_name: Batch size
    question_description: How many nodes restart at once after the canaries, or a percentage. Empty takes the inventory's.
  - &failure_budget
    <<: *text
    variable: vllm_survey_failure_budget
    question_name: Failure budget
    question_description: How many nodes may fail before the rollout halts, or a percentage. Empty takes the inventory's.
  - &force_restart
    <<: *choice
    variable: vllm_survey_force_restart
    question_name: Force a restart
    question_description: Also restart nodes that run the release already.
    default: "false"
  - &expect_change
    <<: *choice
    variable: vllm_survey_expect_change
    question_name: Expect other answers
    question_description: Report a difference from the last good release's answers, and do not fail on it.
    default: "false"

credential_types:
  - natural_key: {type: credential_type, name: vLLM API key, kind: cloud}
    name: vLLM API key
    description: The key that clients must send to the servers.
    kind: cloud
    inputs:
      fields:
        - {id: api_key, label: API key, type: string, secret: true}
      required: [api_key]
    injectors:
      extra_vars:
        vllm_api_key: "{{ api_key }}"

execution_environments:
  - <<: *image_access
    natural_key: *environment
    name: vLLM
    description: Built from awx/execution-environment.yml.
    image: *image
    pull: missing

projects:
  - <<: *repository_access
    natural_key: *project
    name: vLLM
    description: The fleetops.vllm collection.
    organization: *organization
    scm_type: git
    scm_url: *repository
    scm_branch: *branch
    # The revision moves only when someone syncs the project, and so not between a check and its deploy.
    scm_update_on_launch: false
    allow_override: false

job_templates:
  - <<: *job
    natural_key: {type: job_template, name: vLLM deploy, organization: *organization}
    name: vLLM deploy
    description: Stage, rehearse and roll out, without approval.
    playbook: awx/playbooks/deploy.yml
    job_type: run
    survey_enabled: true
    related:
      survey_spec:
        name: Deploy
        description: ""
        spec:
          - *payload_ref
          - *label
          - *batch_size
          - *failure_budget
          - *force_restart
          - *expect_change
          - <<: *choice
            variable: vllm_survey_rehearse_only
            question_name: Rehearse only
            question_description: Stop after the rehearsal, and leave the servers as they are.
            default: "false"

  - <<: *job
    natural_key: {type: job_template, name: vLLM rollback, organization: *organization}
    name: vLLM rollback
    description: Undo the latest deploy, or return to a named one.
    playbook: awx/playbooks/rollback.yml
    job_type: run
    survey_enabled: true
    related:
      survey_spec:
        name: Rollback
        description: ""
        spec:
          - <<: *text
            variable: vllm_survey_rollback_to
            question_name: Label
            question_description: The deploy to return to. Empty undoes the latest.
          - *batch_size
          - *failure_budget

  - <<: *job
    natural_key: {type: job_template, name: vLLM stop, organization: *organization}
    name: vLLM stop
    description: Drain the servers, and keep them down across reboots and deploys. Set the limit to their nodes.
    playbook: awx/playbooks/stop.yml
    job_type: run
    survey_enabled: true
    related:
      survey_spec:
        name: Stop
        description: ""
        spec: [{<<: *reason, required: true}]

  - <<: *job
    natural_key: {type: job_template, name: vLLM start, organization: *organization}
    name: vLLM start
    description: Bring stopped servers back, verified.
    playbook: awx/playbooks/start.yml
    job_type: run
    survey_enabled: true
    related:
      survey_spec:
        name: Start
        description: ""
        spec: [*reason, *batch_size]

  - <<: *job
    natural_key: {type: job_template, name: vLLM restart, organization: *organization}
    name: vLLM restart
    description: Restart what runs, in turns.
    playbook: awx/playbooks/restart.yml
    job_type: run
    survey_enabled: true
    related:
      survey_spec:
        name: Restart
        description: ""
        spec: [*reason, *batch_size, *failure_budget]

  - <<: *job
    natural_key: {type: job_template, name: vLLM history, organization: *organization}
    name: vLLM history
    description: Show who did what, and how it ended. Changes nothing.
    playbook: awx/playbooks/history.yml
    job_type: run
    survey_enabled: false

  - <<: *job
    natural_key: &status {type: job_template, name: vLLM status, organization: *organization}
    name: vLLM status
    description: Show each node's release, health and drift. Changes nothing.
    playbook: awx/playbooks/status.yml
    job_type: run
    survey_enabled: true
    related:
      survey_spec:
        name: Status
        description: ""
        spec:
          - <<: *choice
            variable: vllm_survey_fail_on_drift
            question_name: Fail on drift
            question_description: Fail the job where managed files have drifted. They are shown either way.
            default: "true"
      schedules:
        - natural_key: {type: schedule, name: vLLM drift, unified_job_template: *status}
          name: vLLM drift
          description: Fails when managed files have drifted, or a server does not answer.
          rrule: DTSTART:20260101T001700Z RRULE:FREQ=HOURLY;INTERVAL=1
          enabled: true
          extra_data: {vllm_survey_fail_on_drift: "true"}

  - <<: *job
    natural_key: {type: job_template, name: vLLM verify, organization: *organization}
    name: vLLM verify
    description: Ask the servers real questions. Changes nothing.
    playbook: awx/playbooks/verify.yml
    job_type: run
    survey_enabled: true
    related:
      survey_spec:
        name: Verify
        description: ""
        spec:
          - <<: *text
            variable: vllm_survey_checks
            question_name: Checks
            question_description: Names of shipped checks, such as "default, chat". Empty takes the inventory's.

  - <<: *job
    natural_key: {type: job_template, name: vLLM compare, organization: *organization}
    name: vLLM compare
    description: Measure the variants in vllm_variants on one node, which is out of service meanwhile. Set the limit to it.
    playbook: awx/playbooks/compare.yml
    job_type: run
    ask_variables_on_launch: true
    survey_enabled: true
    related:
      survey_spec:
        name: Compare
        description: ""
        spec:
          - <<: *text
            variable: vllm_survey_compare_rounds
            question_name: Rounds
            question_description: How often each variant is started and measured. Empty takes the inventory's.

  - <<: *unlimited_job
    natural_key: {type: job_template, name: vLLM router, organization: *organization}
    name: vLLM router
    description: Install or update the router on each host that servers name in vllm_router_host.
    playbook: awx/playbooks/router.yml
    job_type: run
    # A router need not be a GPU node.
    limit: ""
    survey_enabled: false

  # The workflow's two jobs. Their answers come from its survey.
  - <<: *job
    natural_key: &check {type: job_template, name: vLLM check, organization: *organization}
    name: vLLM check
    description: Predict a deploy, and publish the commits that it saw.
    playbook: awx/playbooks/check.yml
    job_type: check
    diff_mode: true
    survey_enabled: false

  - <<: *job
    natural_key: &deploy_checked {type: job_template, name: vLLM deploy as checked, organization: *organization}
    name: vLLM deploy as checked
    description: Deploy the commits that the workflow's check saw.
    playbook: awx/playbooks/deploy_checked.yml
    job_type: run
    survey_enabled: false

workflow_job_templates:
  - natural_key: *workflow
    name: vLLM approved deploy
    description: Check, wait for approval, and deploy what was checked.
    organization: *organization
    limit: *limit
    ask_limit_on_launch: true
    allow_simultaneous: false
    survey_enabled: true
    related:
      survey_spec:
        name: Approved deploy
        description: ""
        spec: [*payload_ref, *label, *batch_size, *failure_budget, *force_restart, *expect_change]
      workflow_nodes:
        - natural_key: &deploy_node {type: workflow_job_template_node, identifier: deploy, workflow_job_template: *workflow}
          identifier: deploy
          unified_job_template: *deploy_checked
        - natural_key: &approval_node {type: workflow_job_template_node, identifier: approval, workflow_job_template: *workflow}
          identifier: approval
          related:
            create_approval_template:
              name: Deploy what was checked?
              description: The check job's output has the diff, and its last lines name each node's release and payload.
              timeout: 86400
            success_nodes: [*deploy_node]
        - natural_key: {type: workflow_job_template_node, identifier: check, workflow_job_template: *workflow}
          identifier: check
          unified_job_template: *check
          related:
            success_nodes: [*approval_node]
