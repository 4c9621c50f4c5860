---
format: 1
name: honor_host
description: Makes vLLM 0.6.3 listen on the address that it is given, with SO_REUSEADDR.
requires:
  packages:
    vllm: "==0.6.3"
steps:
  - copy:
      src: listener.py
      dest: vllm/entrypoints/listener.py
    why: The binding itself, apart from the file that vendors and users replace.
  - edit:
      path: vllm/entrypoints/openai/api_server.py
      find: '    sock.bind(("", args.port))'
      replace: |2-
            from vllm.entrypoints.listener import bind_as_asked
            sock = bind_as_asked(sock, args.host, args.port)
    why: >-
      The server ignores --host and listens on every interface, and a restart can find its port busy for a minute.
      It can go with a vLLM that binds to args.host itself.
imports:
  - vllm.entrypoints.listener
