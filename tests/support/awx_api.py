"""A stand-in for the part of AWX's REST API that `awx import` uses. It stores all, and validates nothing."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

API = "/api/v2/"
LISTS = {
    **{f"{kind}s": kind for kind in ("user", "organization", "team", "credential_type", "credential", "project")},
    **{f"{kind}s": kind for kind in ("notification_template", "inventory_source", "execution_environment", "schedule")},
    **{f"{kind}s": kind for kind in ("job_template", "workflow_job_template", "workflow_job_template_node")},
    "system_job_templates": "system_job_template",
    "applications": "o_auth2_application",
    "inventories": "inventory",
}
LINKS = ("organization", "project", "inventory", "execution_environment")
LINKS += ("unified_job_template", "workflow_job_template", "credential", "credential_type")
# Lists below an object: the list that their members are in, and the members' link back.
CHILDREN = {
    "schedules": ("schedules", "unified_job_template"),
    "workflow_nodes": ("workflow_job_template_nodes", "workflow_job_template"),
}
DOCUMENTS = ("survey_spec", "create_approval_template")


class Api(HTTPServer):
    def __init__(self, fields):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.fields = {name: {"type": "id" if name in LINKS else "string"} for name in fields}
        self.objects = {}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def add(self, listing, fields):
        number = len(self.objects) + 1
        if listing == "job_templates" and fields["project"]:
            fields["organization"] = self.objects[fields["project"]]["organization"]
        own = {"id": number, "type": LISTS[listing], "url": f"{API}{listing}/{number}/", "status": "successful"}
        self.objects[number] = {**fields, **own, "success_nodes": []}
        return self.objects[number]

    def all(self, kind):
        return [each for each in self.objects.values() if each["type"] == kind]

    def shown(self, item):
        related = {name: self.objects[item[name]]["url"] for name in LINKS if item.get(name)}
        related.update({name: f"{item['url']}{name}/" for name in (*CHILDREN, *DOCUMENTS, "success_nodes")})
        return {**item, "related": related}

    def page(self, items):
        return {"count": len(items), "next": None, "previous": None, "results": list(map(self.shown, items))}

    def answer(self, method, url, body):
        if method == "OPTIONS":
            return 200, {"actions": {"POST": self.fields}}
        if url.path == "/api/":
            return 200, {"current_version": API, "available_versions": {"v2": API}}
        if url.path == API:
            return 200, {LISTS[name] if name == "inventories" else name: f"{API}{name}/" for name in LISTS}
        listing, *rest = url.path[len(API) :].strip("/").split("/")
        if not rest and method == "POST":
            return 201, self.shown(self.add(listing, body))
        if not rest:
            query = {name: value for name, value in parse_qsl(url.query) if name != "page_size"}
            return 200, self.page([each for each in self.all(LISTS[listing]) if query.items() <= each.items()])
        item = self.objects[int(rest[0])]
        if len(rest) == 2:
            return self.answer_below(method, item, rest[1], body)
        item.update(body or {})
        return 200, self.shown(item)

    def answer_below(self, method, item, name, body):
        if name in DOCUMENTS:
            item[name] = body
            return 200, {}
        if name == "success_nodes":
            if method == "GET":
                return 200, self.page([self.objects[number] for number in item[name]])
            item[name].append(body["id"])
            return 204, None
        listing, parent = CHILDREN[name]
        if method == "GET":
            return 200, self.page([each for each in self.all(LISTS[listing]) if each[parent] == item["id"]])
        return 201, self.shown(self.add(listing, {**body, parent: item["id"]}))


class _Handler(BaseHTTPRequestHandler):
    def serve(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        status, answer = self.server.answer(self.command, urlsplit(self.path), body)
        self.send_response(status)
        self.send_header("Allow", "GET, POST, PUT, OPTIONS")
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(b"" if answer is None else json.dumps(answer).encode())

    do_GET = do_POST = do_PUT = do_OPTIONS = serve

    def log_message(self, *arguments):
        pass
