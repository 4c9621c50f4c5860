"""The product's probes and features, put to a server that a test has started itself."""

from ansible_collections.fleetops.vllm.plugins.module_utils._engine import tasks
from ansible_collections.fleetops.vllm.plugins.module_utils._verify import numerics
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.agreement import Probes, Wanted
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.asking import Asker
from ansible_collections.fleetops.vllm.plugins.module_utils._verify.clients.talk import Subject
from ansible_collections.fleetops.vllm.plugins.plugin_utils._packs import checks

FEATURES = [check["name"] for check in checks.catalogue()["checks"] if check.get("feature")]


def probe(client, model, flags, old=None, has_gpu=False, compares=True, features=FEATURES):
    """`flags` have dashes, and `old` is an earlier result's `own`. The result's `found` has the verdict."""
    card = client.model_card(120)
    client.model = card["id"]
    known = numerics.of(str(model), None, flags, "nvidia" if has_gpu else "cpu")
    files, task = numerics.read_checkpoint(str(model), flags), tasks.detect(client, 120)
    subject = Subject(known, files, card, task, features, checks.SPEECH.read_bytes(), has_gpu)
    probes = Probes(Asker(client, flags, 600), subject, old, Wanted() if compares else None)
    probes.run()
    return probes
