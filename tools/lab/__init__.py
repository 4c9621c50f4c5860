"""The lab: test nodes with real systemd and sshd, in systemd-nspawn containers on this machine."""
