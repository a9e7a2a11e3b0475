import base64
import csv
import json
import re
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from typer.testing import CliRunner

from apportion.adapters.cli.main import app

EXAMPLE = Path(__file__).parents[3] / "examples/simulation"
COMPARISON = [EXAMPLE / "jobs.csv", "--capacity", "gpu=8", "--nodes", 4]
COMPARISON += ["--config", EXAMPLE / "fixed.yaml", "--config", EXAMPLE / "borrowing.yaml"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("jobs.csv").write_text("job,user,submit,duration,members,gpu\n=1+1,@me,0,10.5,1,2\nb,,1,5,2,2\nc,,2,5,1,3\n")


def simulate(*arguments):
    return CliRunner().invoke(app, ["simulate", *map(str, arguments)], catch_exceptions=False)


def plots(page):
    images = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', page)
    return ["".join(ElementTree.fromstring(base64.b64decode(image)).itertext()) for image in images]


def test_json_and_schedule():
    result = simulate("jobs.csv", "--capacity", "gpu=2", "--nodes", 2, "--json", "--schedule", "out.csv")
    summary = json.loads(result.stdout)
    assert (result.exit_code, result.stderr) == (0, "")
    assert [summary[key] for key in ("jobs", "skipped", "rejected", "mean_wait")] == [2, 0, 1, 4.75]
    assert summary["utilisation"] == pytest.approx(41 / 62)
    assert sorted(Path("out.csv").read_text().splitlines()) == [
        "'=1+1,root.default,'@me,0,0,10.5,node-1",
        "b,root.default,anonymous,1,10.5,15.5,node-1",
        "b,root.default,anonymous,1,10.5,15.5,node-2",
        "job,queue,user,submit,start,end,node",
    ]


def test_the_table_says_why_jobs_were_rejected():
    lines = simulate("jobs.csv", "--capacity", "gpu=2", "--nodes", 2).stdout.splitlines()
    assert re.split(r"\s\s+", lines[2]) == ["root.default", "2", "4.75 s", "4.75 s", "9.5 s", "9.5 s", "66.1%"]
    assert any(line.startswith("1 rejected, such as job 'c': gpu=3 is more than") for line in lines)


def test_an_swf_log_brings_its_own_machine():
    Path("log").write_text("; MaxProcs: 4\n" + "".join(f"{n} 0 -1 10 3" + " -1" * 13 + "\n" for n in (1, 2)))
    summary = json.loads(simulate("log", "--json").stdout)
    assert (summary["mean_wait"], summary["utilisation"]) == (5, 0.75)


def test_labels_of_a_node_file_restrict_alibaba_pods():
    Path("nodes.csv").write_text("node,gpu,vcore,label:model\na,1,8,A10\nb,1,8,T4\n")
    header = "name,cpu_milli,memory_mib,num_gpu,gpu_milli,gpu_spec,creation_time,deletion_time\n"
    Path("pods.csv").write_text(header + "p,1000,0,1,600,T4,0,10\nq,1000,0,1,600,T4,0,10\n")
    simulate("pods.csv", "--node-file", "nodes.csv", "--schedule", "out.csv")
    rows = csv.DictReader(Path("out.csv").read_text().splitlines())
    assert [(row["start"], row["node"]) for row in rows] == [("0", "b"), ("10", "b")]


def test_the_example_compares_two_configurations():
    result = simulate(*COMPARISON, "--json", "--schedule", "out.csv", "--report", "report.html")
    fixed, borrowing = json.loads(result.stdout)["runs"]
    assert (fixed["config"], fixed["rejected"], fixed["preemptions"]) == ("fixed", 0, 0)
    assert borrowing["jobs"] == fixed["jobs"]
    assert borrowing["mean_wait"] < fixed["mean_wait"]
    assert borrowing["lost_work"]["gpu"] > 0
    assert Path("out-1.csv").read_text() != Path("out-2.csv").read_text()

    page = Path("report.html").read_text("utf-8")
    assert not re.search(r"https?:|<script|<link", page)
    use, quotas, waits, reasons, preemptions = plots(page)
    assert all("fixed" in plot and "borrowing" in plot for plot in (use, quotas, waits, reasons, preemptions))
    assert "guarantee" in quotas
    assert "maximum" in quotas
    assert "a queue is at its maximum" in reasons


def test_names_stay_text():
    kind = "<b>$\\frac$\x1b[31m名"
    Path("<i>.csv").write_text(f"job,submit,duration,{kind}\nok,0,5,1\n<script>,0,5,9\n", "utf-8")
    result = simulate("<i>.csv", "--capacity", f"{kind}=2", "--report", "report.html")
    page = Path("report.html").read_text("utf-8")
    assert "\\x1b[31m" in result.stdout
    assert not re.search("<i>|<b>|<script", page)
    assert "&lt;script&gt;" in page
    assert "<b>$\\frac$" in plots(page)[0]


@pytest.mark.parametrize("row", ["0,5,9", "0,0,1"], ids=["all rejected", "no time passes"])
def test_a_report_of_next_to_nothing(row):
    Path("jobs.csv").write_text(f"submit,duration,gpu\n{row}\n")
    assert simulate("jobs.csv", "--capacity", "gpu=1", "--report", "report.html").exit_code == 0
    assert "gpu 0.0%" in Path("report.html").read_text("utf-8")


def test_warnings_go_to_standard_error():
    result = simulate("jobs.csv", "--capacity", "vcore=4", "--backfill", "--json")
    assert json.loads(result.stdout)["rejected"] == 3
    assert "no estimates" in result.stderr
    assert "'gpu', which no node has" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.csv --capacity gpu=1", "missing.csv: No such file"),
        ("jobs.csv", "give --capacity gpu=N"),
        ("jobs.csv --capacity gpu", "not TYPE=AMOUNT"),
        ("jobs.csv --capacity gpu=-1", "is negative"),
        ("jobs.csv --capacity gpu=1,gpu=2", "given twice"),
        ("jobs.csv --capacity gpu=1e15", "GPUs in all"),
        ("jobs.csv --capacity gpu=1 --nodes 0", "from 1 to 100,000"),
        ("jobs.csv --nodes 2", "say what each node has"),
        ("jobs.csv --capacity gpu=1 --node-file jobs.csv", "leave out --capacity"),
        ("jobs.csv --node-file jobs.csv", "jobs.csv, line 1: "),
        ("jobs.csv --capacity gpu=1 --config jobs.csv", "jobs.csv, line 1: "),
        ("jobs.csv --capacity gpu=1 --schedule jobs.csv", "would overwrite"),
        ("jobs.csv --capacity gpu=1 --report nowhere/report.html", "folder does not exist"),
    ],
)
def test_bad_usage(arguments, message):
    result = simulate(*arguments.split())
    assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (2, "", 1)
    assert message in result.stderr


def test_a_report_names_the_extra_that_it_needs(monkeypatch):
    monkeypatch.delitem(sys.modules, "apportion.adapters.simulator.report", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    result = simulate("jobs.csv", "--capacity", "gpu=1", "--report", "report.html")
    assert result.exit_code == 2
    assert "'plots'" in result.stderr
