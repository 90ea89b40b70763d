"""Reads what an output folder says about itself, and what a build says about the folder."""

import json

import onnx


def stale(build):
    """The reason for each stale file, by name in the output folder. A warning must name it too."""
    reasons = {}
    for entry in build.report["stale"]:
        name = entry["path"].split("/", 2)[2]
        assert name in build.stderr and name not in reasons
        reasons[name] = entry["reason"]
    return reasons


def removed(build):
    return sorted(path.split("/", 2)[2] for path in build.report["removed"])


def listed_sums(text):
    return {name: digest for digest, name in (line.split("  ") for line in text.decode().splitlines())}


def manifest_sums(text):
    outputs = json.loads(text)["outputs"].values()
    return {name: file["sha256"] for output in outputs for name, file in output["files"].items()}


def declared_data_files(text):
    return json.loads(text).get("transformers.js_config", {}).get("use_external_data_format", {})


def data_files_of(name, content):
    """The names of the data files that a graph reads."""
    folder = name.rpartition("/")[0]
    entries = [entry for tensor in onnx.load_from_string(content).graph.initializer for entry in tensor.external_data]
    return {f"{folder}/{entry.value}".lstrip("/") for entry in entries if entry.key == "location"}
