---
argument_specs:
  main:
    short_description: Apply packs to a node's vLLM, all or nothing
    description: Commits the packs' steps with M(fleetops.vllm.patch). It builds nothing and restarts nothing.
    options: &options
      vllm_packs:
        description: >-
          The packs, in order. Each is a shipped pack's name, a folder's path, or a mapping with C(name) or C(path),
          and C(payload). An empty list stands for the vendor's files.
        type: list
        elements: raw
        required: true
      vllm_payload_ref:
        description: For a deploy, a branch, tag or commit in place of the C(ref) of the git payloads.
        type: str
      vllm_payload_commits:
        description: >-
          For a deploy, the C(payloads) that an earlier run published. Each git payload must be listed there, and is
          taken at that commit wherever its ref has moved.
        type: list
        elements: dict
      vllm_roots:
        description: C(all) changes every distinct install, C(active) only the one that the service imports.
        type: str
        choices: [all, active]
        default: all
      vllm_overwrite_edits:
        description: Replace managed files that were edited by hand. A copy of each is kept in the state folder.
        type: bool
        default: false
      vllm_keep_releases:
        description: How many releases the node keeps for rollbacks.
        type: int
        default: 5
      vllm_originals:
        description: >-
          For a node that a script has patched already, a folder or archive on the controller with the package as the
          vendor shipped it, or a list of them.
        type: raw
      vllm_trust_modified:
        description: Let the pin playbook pin files that were changed after they were installed.
        type: bool
        default: false
  stage:
    short_description: Stage a release, for the other roles
    options: *options
  pin:
    short_description: Write packs' pins from the node's original files
    options: *options
