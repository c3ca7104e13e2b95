"""The report in headless Chromium, the other views from Python, and the plan file against its schema."""

import html
import json
import os
import shutil
import subprocess
from pathlib import Path

import jsonschema
import pytest

import shardwise

ROOT = Path(__file__).parents[2]
TINY = ROOT / "testdata/models/tiny"
NAME = "</script><b>"
SECTIONS = ["Verdict", "Model", "Tensors", "Timeline", "Memory", "Memory against time"]

# Opens every fold of the pages in its frames, and then replaces itself with what it found.
INSPECTOR = """<script>onload = () => {
  const inspect = ({contentDocument: page, contentWindow: window}) => {
    const all = selector => [...page.querySelectorAll(selector)];
    all("details").forEach(own => own.open = true);
    return {
      sections: all("h2").map(own => own.textContent),
      names: all("h1, .operator code").map(own => own.textContent),
      text: page.body.innerText,
      bold: all("b").length,
      scripts: page.scripts.length,
      loaded: window.performance.getEntriesByType("resource").length,
      overflow: page.documentElement.scrollWidth - page.documentElement.clientWidth,
      pictures: all("figure use").map(own => own.getBBox().width),
      broken: all("svg").filter(own => /NaN|inf/.test(own.innerHTML.replace(/>[^<]*/g, ""))).length,
    };
  };
  const notebook = document.querySelector("#notebook");
  document.body.textContent = JSON.stringify({
    pages: Object.fromEntries([...document.querySelectorAll("iframe[src]")].map(own => [own.name, inspect(own)])),
    cell: [...notebook.querySelectorAll("*")].map(own => [own.tagName, own.sandbox.length, own.srcdoc]),
    sheets: document.styleSheets.length,
  });
}</script>"""


def renamed(plan, name, folder):
    """With all that a model, a cluster file or a pin can name called `name`."""
    fields = json.loads(plan.to_json())
    fields["model"]["name"] = fields["cluster"]["name"] = fields["cluster"]["levels"][0]["name"] = name
    fields["pins"] = [name]
    for operator in fields["operators"]:
        cuts = [cut and name for cut in operator["cuts"]]
        operator.update(name=name, kind=name + operator["kind"], scope=f"{name[2:]}.{operator['scope']}", cuts=cuts)
    for parameter in fields["parameters"]:
        parameter["name"] += name
    (folder / "renamed.json").write_text(json.dumps(fields))
    return shardwise.Plan.load(folder / "renamed.json")


@pytest.fixture(scope="module")
def plans():
    def plan(model, cluster, **options):
        return shardwise.plan(model, cluster=cluster, **options)

    text = {"batch": 8, "seq": 16}
    decoder, wide = ROOT / "examples/decoder-1b.toml", {"batch": 1024, "seq": 1024}
    return {
        "searched": plan(TINY / "llama.onnx", "h100:4", dims=text, mesh=(2, 2)),
        "pipeline": plan(TINY / "gpt2.onnx", "h100:4", dims=text, recipe="pp=2,fsdp=2,recompute=full"),
        "tables": plan(TINY / "dlrm.onnx", "h100:4", dims={"batch": 8}, table_optimizer="fused"),
        "experts": plan(TINY / "moe.onnx", "h100:4", dims=text, recipe="fsdp=4,ep=2"),
        "uneven": plan(TINY / "llama.onnx", "h100:7", dims=text, recipe="tp=7", inference=True),
        "alone": plan(TINY / "resnet.onnx", "h100:1", dims={"batch": 2}),
        "large": plan(decoder, "h100:1024", dims=wide, recipe="fsdp=256,tp=4"),
        "old": shardwise.Plan.load(ROOT / "testdata/plans/format-1.json"),
    }


@pytest.fixture(scope="module")
def seen(plans, tmp_path_factory):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    assert chromium, "this test needs Chromium on PATH"
    folder = tmp_path_factory.mktemp("pages")
    hostile = renamed(plans["searched"], NAME, folder)
    pages = {**plans, "hostile": hostile, "harmless": renamed(plans["searched"], "(/script)(b)", folder)}
    for name, plan in pages.items():
        plan.report(folder / f"{name}.html")
    frames = "".join(f'<iframe name="{name}" src="{name}.html" width="1280"></iframe>' for name in pages)
    notebook = f'<div id="notebook">{hostile._repr_html_()}</div>'
    (folder / "index.html").write_text(f'<meta charset="utf-8">{INSPECTOR}{frames}{notebook}', encoding="utf-8")

    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    # It does not start as root with its sandbox.
    flags += " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    words = [chromium, *flags.split(), f"--user-data-dir={folder / 'profile'}", (folder / "index.html").as_uri()]
    printed = subprocess.run(words, capture_output=True, encoding="utf-8", timeout=300, check=True).stdout
    found = json.loads(html.unescape(printed.split("<body>")[1].split("</body>")[0]))
    return {**found, "hostile_page": hostile.report()}


def test_every_kind_of_plan_fits_a_laptop_and_loads_nothing(seen):
    assert len(seen["pages"]) == 10
    for name, page in seen["pages"].items():
        assert page["sections"] == SECTIONS, name
        assert [page[fault] for fault in ("scripts", "loaded", "overflow", "broken")] == [0, 0, 0, 0], name
        assert min(page["pictures"]) > 160, name


def test_a_page_says_what_is_special_about_its_plan(seen):
    expected = {
        "pipeline": ["stage 1", "recomputed", "bubble"],
        "tables": ["Placed tables"],
        "experts": ["to experts"],
        "uneven": ["inference", "7 pieces of up to"],
        "large": ["layers.{0-15} \N{MULTIPLICATION SIGN}16", "batch/256", "FSDP/256", "1024 pieces"],
        "old": ["no timeline"],
    }
    for name, phrases in expected.items():
        text = seen["pages"][name]["text"]
        assert [phrase for phrase in phrases if phrase not in text] == [], name


def test_a_name_that_is_markup_stays_text(seen):
    hostile, harmless = seen["pages"]["hostile"], seen["pages"]["harmless"]
    assert hostile["names"][:2] == [NAME, NAME]
    assert hostile["bold"] == harmless["bold"]


def test_a_notebook_gets_the_page_in_one_sandboxed_frame(seen):
    assert seen["cell"] == [["IFRAME", 0, seen["hostile_page"]]]
    assert seen["sheets"] == 0


def test_answers_have_the_fields_of_json_and_print_as_text(plans, tmp_path):
    plan = plans["searched"]
    answer = plan.explain("layers.0.mlp.up_proj")
    assert answer.groups[0].alternatives[0].fits
    assert "Next best" in str(answer)
    assert plan.explain().predicted == plan.predicted
    assert plan.diff(plans["uneven"]).b.mesh == [7]
    assert plan.trace(tmp_path / "trace.json") == (tmp_path / "trace.json").read_text()
    with pytest.raises(shardwise.BadInputError, match="matches no operator"):
        plan.explain("nothing")


def test_plans_follow_the_published_schema(plans):
    schema = json.loads((ROOT / "docs/plan.schema.json").read_text())
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for name in "searched", "pipeline", "tables", "experts":
        validator.validate(plans[name].fields)
    old = json.loads((ROOT / "testdata/plans/format-1.json").read_text())
    validator.validate(old)
    for wrong in {"format": 2}, {"mesh": "8x8"}, {"meshes": []}:
        assert not validator.is_valid({**old, **wrong})
