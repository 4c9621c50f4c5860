---
# Real vLLM on three nodes.
prerun: false
ansible:
  executor:
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_PROJECT_DIRECTORY}/inventories/lab
        - --extra-vars=vllm_agreement=false  # the demo's test covers it, and it takes most of a minute on each node
  cfg:
    defaults:
      collections_path: ${MOLECULE_PROJECT_DIRECTORY}/collections
      force_valid_group_names: ignore
      callback_result_format: yaml
      display_skipped_hosts: false
      host_key_checking: true
    connection:
      pipelining: true
  playbooks:
    create: ../shared/create.yml
    converge: ../../deploy.yml
    destroy: ../shared/destroy.yml
verifier:
  name: testinfra
  options:
    durations: "5"
    v: true
scenario:
  test_sequence:
    - destroy  # Molecule would trust the lab of an interrupted run
    - create
    - converge
    - idempotence
    - verify
    - destroy
