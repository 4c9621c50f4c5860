---
minor_changes:
  - >-
    A script works without privileges as it does with them, also in a bake. It may use fixed paths,
    ``site.getsitepackages()`` and ``pip install``.
  - In a script, pip takes the payload's wheels in place of an index.
  - A failed script's whole output is shown, or left in a file on the node.
  - A ``shell`` step has ``needs_if_present``, and a glob in ``imports`` that begins with ``?`` may match nothing.
  - A check's ``command`` takes its script along from the payload. A check has the keys ``needs`` and ``payload``.
  - "``bi100_script`` takes revisions without ``ex_engine/`` or binaries, and forbids the log lines of a failed hot path."
  - "``inventories/bi100`` sends one prompt at a time. In your copy, set ``vllm_agreement: serial`` and the load's ``concurrency: 1``."
bugfixes:
  - >-
    ``bi100_script`` fails on a patcher's ``[warn]``, ``[error]`` or ``[FAIL]``. If such a line is harmless, put it
    under ``accept`` in the pack's entry.
  - The rehearsal validates a reasoning parser that a patched server imports only after it has loaded the model.
  - What importing a package prints before a script has run no longer fails the script.
  - >-
    An export's ``apply.sh`` refuses an image that lacks a package's upgrade or change that was made on the node by hand.
    Export from a fresh node or container.
security_fixes:
  - The login in a git payload's URL is on no command line, and no credential helper stores it.
  - An export leaves out a variable whose URL has only a user part, and refuses a flag that holds a token.
breaking_changes:
  - >-
    If a script writes code that names its payload's folder, the release carries that folder, and the code names the copy.
    The next deploy of such a pack restarts the server. Files that you kept in that folder on the nodes go into the payload.
  - >-
    A script fails if it writes outside the packages and the model, where it was only warned about. Temporary files, caches
    and logs do not count. If the server does not need the file, ``accept`` the line that the message gives.
  - >-
    A shell script gets the payload's files that it spells out, or that a script or a hook of its own does. If it changes
    more with them, the next deploy is a new release. Look at ``--check`` first.
  - >-
    A link in a script's ``needs`` that leads to no source stays a link, where it was left out. A relative one to a file
    outside the payload is refused. Put the file itself there.
  - >-
    A pack with ``follows``, such as ``bi100_qwen36``, refuses another revision of its script. List ``bi100_script`` in
    its place.
