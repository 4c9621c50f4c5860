---
# Two servers and their router, all on node1.
all:
  hosts:
    gateway:
      ansible_host: node1
      ansible_ssh_common_args: -F {{ (lab_access ~ '/ssh_config') | quote }}
      lab_access: &access "{{ (inventory_dir ~ '/../../../.local/lab/access') | realpath }}"
      ansible_control_path: "%(directory)s/%%C"
      ansible_python_interpreter: /usr/bin/python3
      vllm_router_listen: 0.0.0.0
gpu-nodes:
  children:
    pair:
      hosts:
        left: {vllm_port: 8001, lab_access: *access}
        right: {vllm_port: 8002, lab_access: *access}
      vars:
        ansible_host: node1
        vllm_install: beside
        vllm_state_dir: /var/lib/vllm-{{ inventory_hostname }}
        vllm_service_name: vllm-{{ inventory_hostname }}
        vllm_router_host: gateway
