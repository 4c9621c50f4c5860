"""The alert rules under promtool, and the list of servers under Prometheus itself, scraping real vLLM."""

import json
import re
import shutil
import subprocess
import urllib.parse
import urllib.request

import pytest
import yaml

from tests.integration.install.test_installed import use_real_vllm
from tests.support.fleet import ROOT, Fleet, free_port, wait_for
from tools.layout import LOCAL

RULES = ROOT / "examples" / "prometheus" / "alerts.yml"
METRICS = sorted(set(re.findall(r"vllm:\w+", RULES.read_text())))
STILL, RISING = "7x200", "0+60x200"


@pytest.fixture(scope="module")
def programs():
    """Debian's build, unpacked and not installed: its package would start a service."""
    folder = LOCAL / "cache" / "prometheus"
    if not (folder / "usr/bin/promtool").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        subprocess.run(["apt-get", "download", "prometheus"], cwd=folder, check=True)
        subprocess.run(["dpkg", "--extract", *folder.glob("*.deb"), folder], check=True)
    return folder / "usr" / "bin"


def server(node="a", up="1x200", running="0x200", waiting="0x200", generated=STILL, prompted=STILL, **labels):
    """Its series, with a value a minute."""
    named = {"vllm_node": node, "vllm_pool": "m", "vllm_configuration": "1", **labels}
    selector = ",".join(f'{name}="{value}"' for name, value in named.items())
    values = dict(zip(["up", *METRICS], [up, generated, running, waiting, prompted], strict=True))
    return [{"series": f"{name}{{{selector}}}", "values": each} for name, each in values.items()]


@pytest.mark.parametrize(
    ("series", "minute", "alert"),
    [
        (server() + server("b", running="3x200", generated=RISING), 130, None),
        (server(up="1x9 0x4 1x2 0x4 1x100"), 25, None),  # a deploy that reverts
        (server(running="1x200", prompted=RISING), 30, None),  # a long prefill
        (server(running="0x20 1x100"), 28, None),  # the first request after a quiet hour
        (server() + server("b", vllm_pool="n", vllm_configuration="2"), 130, None),
        (server() + server("b", vllm_configuration="2"), 60, None),  # a rollout
        (server(up="1x5 0x100"), 20, "VllmDown"),
        (server(running="1x200", generated="0+60x5 300x100"), 25, "VllmStalled"),
        (server(waiting="4x200"), 25, "VllmStalled"),
        (server(up="1x5 0x3 1x2 0x3 1x2 0x3 1x50"), 30, "VllmRestarting"),
        (server() + server("b", vllm_configuration="2"), 130, "VllmMixedReleases"),
    ],
)
def test_each_alert_fires_for_its_fault_alone(programs, tmp_path, series, minute, alert):
    expected = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
    firing = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": f"{minute}m"}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [{**firing, "exp_samples": expected}]}
    (tmp_path / "test.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "tests": [test]}))
    subprocess.run([programs / "promtool", "test", "rules", tmp_path / "test.yml"], check=True)


def test_prometheus_finds_real_vllm_and_every_metric_that_the_rules_read(programs, tmp_path, request):
    fleet, port = Fleet(tmp_path, 1), free_port()
    request.addfinalizer(fleet.stop)
    use_real_vllm(fleet.hosts["node1"])
    run = fleet.run("deploy", vllm_prometheus_file=str(tmp_path / "vllm.json"), vllm_label="first")
    assert run.status == 0, run.output
    job = {"job_name": "vllm", "scrape_interval": "2s", "file_sd_configs": [{"files": ["vllm.json"]}]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"rule_files": [str(RULES)], "scrape_configs": [job]}))
    subprocess.run([programs / "promtool", "check", "config", "prometheus.yml"], cwd=tmp_path, check=True)

    def query(text):
        url = f"http://127.0.0.1:{port}/api/v1/query?query={urllib.parse.quote(text)}"
        try:
            with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=10) as answer:
                return [row["metric"] for row in json.load(answer)["data"]["result"]]
        except OSError:  # it is still starting
            return []

    options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address=127.0.0.1:{port}"]
    with subprocess.Popen([programs / "prometheus", *options], cwd=tmp_path) as prometheus:
        try:
            wait_for(lambda: all(map(query, METRICS)))
            (labels,) = query("up == 1")
            assert query("vllm:num_requests_running + vllm:num_requests_waiting")
        finally:
            prometheus.terminate()
    release = run.data["nodes"]["node1"]["release"]
    assert [labels[f"vllm_{name}"] for name in ("node", "pool", "deploy", "release")] == [
        "node1",
        "smollm2",
        "first",
        release,
    ]
