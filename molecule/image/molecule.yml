---
# Images: the stand-in under each engine and systemd in the lab, then real current vLLM under Docker on this machine.
prerun: false
ansible:
  executor:
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_PROJECT_DIRECTORY}/inventories/lab
        - --inventory=${MOLECULE_SCENARIO_DIRECTORY}/inventory
        - --limit=localhost,node1,node2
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
    prepare: prepare.yml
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
    - prepare
    - converge
    - idempotence
    - verify
    - destroy
