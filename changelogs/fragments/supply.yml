---
minor_changes:
  - An image in ``vllm_runtime`` is pulled while the old server runs, with ``vllm_registry_login`` if its registry wants
    one. A node that cannot pull it gets it through the controller. Pulled images go with their last release.
  - The playbook ``image`` makes an export's folder from an image and packs, on the controller and without a GPU.
  - A model's files travel in parcels of up to 256 MiB, and no longer in one call each.
  - A transfer of wheels that was cut goes on where it ended. Downloading, sending and installing say at which wheel they are.
  - A node receives all kernels that other nodes have built in one call.
