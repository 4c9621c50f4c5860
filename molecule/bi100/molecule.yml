---
# inventories/bi100 and its packs on one node, with stand-ins for ixsmi, CoreX's compiler and the model's server.
# The node begins as a script has patched it, with a server that was started by hand.
prerun: false
ansible:
  executor:
    args:
      ansible_playbook:
        - --inventory=${MOLECULE_PROJECT_DIRECTORY}/inventories/bi100
        - --inventory=${MOLECULE_SCENARIO_DIRECTORY}/inventory
  cfg:
    defaults:
      collections_path: ${MOLECULE_PROJECT_DIRECTORY}/collections
      force_valid_group_names: ignore
      callback_result_format: yaml
      display_skipped_hosts: false
    connection:
      pipelining: true
  playbooks:
    create: ../shared/create.yml
    converge: ../../deploy.yml
    destroy: ../shared/destroy.yml
verifier:
  name: testinfra
scenario:
  test_sequence:
    - destroy
    - create
    - verify first_contact
    - converge
    - idempotence
    - verify deployed
    - verify image
    - destroy
