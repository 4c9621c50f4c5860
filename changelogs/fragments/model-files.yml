---
minor_changes:
  - >-
    ``vllm_model_source`` takes ``include`` and ``exclude``, and the run lists what it leaves out.
breaking_changes:
  - >-
    A model is now all of its files, subfolders included, but for those that are known to be unused. Every file or
    folder that a flag names counts too. A change in any of them is a new release. The first deploy restarts
    only a server that is older than one of those files. If a program writes into the model's folder, or into one that a
    flag names without saying so in its name, put an empty file ``CACHEDIR.TAG`` into the folder that it writes to.
  - >-
    ``vllm_model_source`` brings those files too, so the first deploy may transfer more. A running server stays on its
    smaller copy until its next release. Use ``exclude`` for large files that you do not need.
  - >-
    A deploy is refused if a flag names a file that is missing, or that the server's account cannot read. Put the file
    there, or take the flag out.
bugfixes:
  - >-
    ``vllm_model_source`` left heads such as ``sparse_linear.pt`` and subfolders such as an audio encoder's behind.
  - >-
    From a folder with Mistral's and Hugging Face's weights, each node gets the format that its vLLM loads.
  - >-
    A renewed ``ssl-certfile``, ``ssl-keyfile`` or ``ssl-ca-certs`` restarts the server, and one that cannot be loaded is
    refused before the stop. They are no part of a release. This includes a renewal from before the upgrade.
  - >-
    A dangling link, a loop of links or an unreadable file in a model's folder is named if vLLM would open it, and is
    passed over otherwise.
