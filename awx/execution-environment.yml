---
# The collection itself comes from the project, so this image outlives its revisions.
version: 3
images:
  base_image:
    name: quay.io/centos/centos:stream9
dependencies:
  python_interpreter:
    package_system: python3.12
    python_path: /usr/bin/python3.12
  ansible_core:
    # The last that manages nodes with Python 3.8.
    package_pip: ansible-core>=2.19,<2.20
  ansible_runner:
    package_pip: ansible-runner
  python: ../requirements.txt
  system:
    - git-core [platform:rpm]
    - openssh-clients [platform:rpm]
    - sshpass [platform:rpm]
