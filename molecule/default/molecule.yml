---
# The story on real vLLM: two versions of it behind one endpoint, deployed and then upgraded under traffic.
prerun: false
ansible:
  executor:
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_PROJECT_DIRECTORY}/inventories/lab
        - --inventory=${MOLECULE_SCENARIO_DIRECTORY}/inventory
        - --limit=localhost,servers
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
    prepare: ../shared/current_vllm.yml
    converge: ../../deploy.yml
    destroy: ../shared/destroy.yml
verifier:
  name: testinfra
  options:
    durations: "5"
    m: ${FLEETOPS_MARKERS:-not long}
    v: true
scenario:
  test_sequence:
    - destroy  # Molecule would trust the lab of an interrupted run
    - create
    - prepare
    - converge
    - idempotence
    - verify
    - destroy
