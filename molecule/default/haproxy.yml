---
- name: Put the example's HAProxy in front of the fleet
  hosts: all
  gather_facts: false
  tasks:
    - name: Configure HAProxy
      ansible.builtin.template:
        src: "{{ playbook_dir }}/../../examples/haproxy/haproxy.cfg.j2"
        dest: /etc/haproxy/haproxy.cfg
        mode: "0644"
        validate: haproxy -c -f %s

    - name: Start HAProxy
      ansible.builtin.systemd_service:
        name: haproxy
        state: restarted
