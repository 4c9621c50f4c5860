---
- name: Give each node its engine, and an image with the stand-in
  hosts: gpu-nodes
  gather_facts: false
  vars:
    checkout: "{{ playbook_dir }}/../.."
    parcel: "{{ lookup('ansible.builtin.env', 'MOLECULE_EPHEMERAL_DIRECTORY') }}/parcel"
    packages: >-
      podman conmon crun netavark golang-github-containers-common golang-github-containers-image libassuan0
      libglib2.0-0 libgpgme11 libsubid4 libyajl2 docker.io containerd runc
  tasks:
    - name: Fetch Debian's packages and make the image, since the node has no network
      ansible.builtin.shell:
        cmd: >-
          mkdir -p {{ parcel | quote }} && cd {{ parcel | quote }} && apt-get download {{ packages }} &&
          {{ ansible_playbook_python | quote }} -c
          'from tests.support.containers import write_image; write_image("image.tar", "localhost/vllm:stable")'
      environment:
        PYTHONPATH: "{{ checkout }}:{{ checkout }}/collections"
      delegate_to: localhost
      run_once: true  # noqa: run-once[task]
      vars:
        ansible_become: false
      changed_when: true

    - name: Copy them
      ansible.builtin.copy:
        src: "{{ parcel }}"
        dest: /opt/
        mode: "0644"
        directory_mode: "0755"

    - name: Unpack the packages
      ansible.builtin.shell:
        cmd: >-
          set -eo pipefail; for deb in /opt/parcel/*.deb; do
          dpkg-deb --fsys-tarfile "$deb" | tar -x --skip-old-files --keep-directory-symlink --exclude=./etc/cni -C /; done
        executable: /bin/bash
        creates: /usr/bin/podman

    - name: Make the engines' folders
      ansible.builtin.file:
        path: "{{ item }}"
        state: directory
        mode: "0755"
      loop: [/etc/containers, /etc/docker]

    - name: Fit the engines to the lab
      ansible.builtin.copy:
        src: "{{ item.value }}"
        dest: "{{ item.key }}"
        mode: preserve
      loop: "{{ fittings | dict2items }}"
      vars:
        fittings:
          /etc/containers/containers.conf: containers.conf
          /etc/containers/storage.conf: storage.conf
          /etc/docker/daemon.json: daemon.json
          /usr/local/bin/crun: crun
          /usr/local/bin/docker: engine
          /usr/local/bin/podman: engine

    - name: Start Docker, as its package would
      ansible.builtin.shell:
        cmd: groupadd --force --system docker && systemctl daemon-reload && systemctl enable --now docker
      when: lab_engine == 'docker'
      changed_when: true

    - name: Load the image
      ansible.builtin.command: "{{ lab_engine }} load --input /opt/parcel/image.tar"
      changed_when: true
