---
# The nodes of `make lab`. A larger lab lists all of its nodes in .local/lab/access/hosts.json: add that with a second -i.
gpu-nodes:
  hosts:
    node[1:3]:
