"""Times qbuild beside the Python tools, and prints ratios and peak memory as a Markdown table."""

# This process imports nothing large, because a child's peak memory starts at its parent's.
import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
QBUILD = ROOT / "target/release/qbuild"
OPS = ["nbits", "fp16", "int8-dynamic", "int8-weights", "bnb4", "metadata"]
# qbuild hashes a source again for as long as it is this new.
SETTLING_SECONDS = 2.1


@dataclass
class Cost:
    seconds: float
    mebibytes: float

    def __str__(self) -> str:
        duration = f"{self.seconds:.3g} s" if self.seconds >= 1 else f"{self.seconds * 1000:.0f} ms"
        return duration + (f", {self.mebibytes:,.0f} MiB" if self.mebibytes else "")


def measure(*command: object) -> Cost:
    started = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([str(part) for part in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')}")
    return Cost(time.perf_counter() - started, usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10))


def row(work: str, ours: Cost, other: str, theirs: Cost, faster: bool = True) -> None:
    ratio = theirs.seconds / ours.seconds if faster else ours.seconds / theirs.seconds
    comparison = f"{two_digits(ratio)} times as {'fast' if faster else 'long'}"
    print(f"| {work} | {ours} | {other}: {theirs} | {comparison} |", flush=True)


def two_digits(number: float) -> str:
    """Runs differ in any further digit."""
    text = f"{number:#.2g}"
    return f"{float(text):,.0f}" if float(text) >= 10 else text


def native(*arguments: object) -> Cost:
    command = ["cargo", "bench", "--quiet", "--bench", "native", "--", *map(str, arguments)]
    return Cost(float(subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout), 0)


class Benchmark:
    def __init__(self, folder: Path, runs: int) -> None:
        self.folder, self.runs = folder, runs
        self.out, self.cache = folder / "out", folder / "cache"

    def median(self, run: Callable[[], Cost]) -> Cost:
        return self.in_turns(run)[0]

    def in_turns(self, *runs: Callable[[], Cost]) -> list[Cost]:
        """The median time and highest peak of each. Taking turns spreads the machine's moods over all alike."""
        rounds = [[run() for run in runs] for _ in range(self.runs)]
        return [
            Cost(statistics.median(cost.seconds for cost in costs), max(cost.mebibytes for cost in costs))
            for costs in zip(*rounds, strict=True)
        ]

    def cold(self, source: Path, run: Callable[[], Cost]) -> Cost:
        """Starts with the source in memory, nothing waiting for the disk, and no cache or outputs."""
        for path in filter(Path.is_file, source.iterdir()):
            with path.open("rb") as file:
                while file.read(1 << 20):
                    pass
        os.sync()
        shutil.rmtree(self.out, ignore_errors=True)
        shutil.rmtree(self.cache, ignore_errors=True)
        return run()

    def build(self, recipe: Path, *arguments: object) -> Cost:
        return measure(QBUILD, recipe, "--out", self.out, "--cache", self.cache, *arguments)

    def python(self, script: str, *arguments: object) -> Cost:
        return measure(sys.executable, ROOT / "bench" / script, *arguments)

    def steps(self, model: Path, steps: list[str]) -> Cost:
        recipe = self.folder / "recipe.toml"
        tables = (f'[steps.s{index}]\noutput = "{index}.onnx"\n{keys}\n' for index, keys in enumerate(steps))
        recipe.write_text(f"[models]\nmodel = {quoted(model)}\n{''.join(tables)}")
        return self.median(lambda: self.cold(model.parent, lambda: self.build(recipe)))

    def parakeet(self, source: Path) -> None:
        def build(*arguments: str) -> Cost:
            return self.build(ROOT / "recipes/parakeet.toml", "--set", f"source={source}", *arguments)

        def rewrite_encoders() -> Cost:
            os.sync()
            return build("--set", f"metadata.comment={time.time_ns()}")

        def copy_encoders() -> Cost:
            os.sync()
            for path in (self.folder / "copies").iterdir():
                path.unlink()
            return measure("cp", *self.out.glob("encoder.*"), self.folder / "copies")

        theirs = self.cold(source, lambda: self.python("python_tools.py", "parakeet", source, self.out))
        sizes = [path.stat().st_size for path in self.out.iterdir()]
        floor, cold = self.in_turns(
            lambda: self.cold(source, lambda: native("floor", source, self.out, *sizes)),
            lambda: self.cold(source, build),
        )
        row("Parakeet, empty cache", cold, "Python", theirs)
        row("Parakeet, empty cache", cold, "hashing the source and writing the outputs' bytes", floor, faster=False)
        cached = sum(path.stat().st_size for path in self.cache.rglob("*") if path.is_file())
        print(f"| Parakeet, the cache's size | {cached / 1e6:.0f} MB | the outputs: {sum(sizes) / 1e6:,.0f} MB | |")
        row("Parakeet, nothing changed", self.median(build), "Python", theirs)
        (self.folder / "copies").mkdir()
        copy, rewrite = self.in_turns(copy_encoders, rewrite_encoders)
        shutil.rmtree(self.folder / "copies")
        row("Parakeet, one metadata value", rewrite, "`cp` of the encoders", copy, faster=False)

    def gptq(self, model: Path, tokenizer: Path, text: Path) -> None:
        recipe = self.folder / "recipe.toml"
        samples = f"{{ text = {quoted(text)}, tokenizer = {quoted(tokenizer)} }}"
        step = f'op = "nbits", method = "gptq", calibration = {samples}, exclude = "{{exclude}}", output = "q4.onnx"'
        recipe.write_text(f"vars.exclude = []\nmodels.model = {quoted(model)}\nsteps.q4 = {{ {step} }}\n")
        facts = subprocess.run([QBUILD, "inspect", model, "--json"], check=True, stdout=subprocess.PIPE).stdout
        weight = next(tensor["name"] for tensor in json.loads(facts)["tensors"] if "MatMul" in tensor["name"])
        first, again = self.in_turns(
            lambda: self.cold(model.parent, lambda: self.build(recipe)),
            lambda: self.build(recipe, "--set", f"exclude={json.dumps([weight])}"),
        )
        row(f"`gptq` on {model.name}, one weight excluded", again, "its first build", first, faster=False)

    def op(self, op: str, model: Path, name: str, samples: Path | None = None) -> None:
        arguments = [op, model, self.out / "result.onnx", *filter(None, [samples])]
        theirs = self.cold(model.parent, lambda: self.python("python_tools.py", *arguments))
        keys = f'op = "{op}"' + (f"\ncalibration = {quoted(samples)}" if samples else "")
        keys += '\nset.comment = "timed"' if op == "metadata" else ""
        row(f"`{op}` on {name}", self.steps(model, [keys]), "Python", theirs)

    def chain(self, layers: int, width: int, steps: list[str], *options: str) -> Cost:
        with tempfile.TemporaryDirectory(dir=self.folder) as folder:
            model = Path(folder, "model.onnx")
            self.python("synthetic.py", model, layers, width, *options)
            time.sleep(SETTLING_SECONDS)
            return self.steps(model, steps)

    def scaling(self) -> None:
        # Other load on the machine only ever adds time, so the fastest run is the truest.
        pairs = [(native("kernels", 1), native("kernels", 2)) for _ in range(9)]
        one, two = (min(costs, key=lambda cost: cost.seconds) for costs in zip(*pairs, strict=True))
        row("Kernels on two threads", two, "one thread", one)
        ops = [f'op = "{op}"' for op in OPS[:3]]
        row("2 GB of weights", self.chain(30, 4096, ops), "a tenth as many", self.chain(3, 4096, ops), faster=False)
        row("100,000 nodes", self.chain(50_000, 4, ops), "a tenth as many", self.chain(5_000, 4, ops), faster=False)
        long, short = (self.chain(layers, 32, ops, "tied") for layers in (30_000, 3_000))
        row("30,000 Identity nodes in a chain", long, "a tenth as many", short, faster=False)
        stamps = [f'op = "metadata"\nset.number = {number}' for number in range(1000)]
        row("1,000 steps", self.chain(2, 64, stamps), "a tenth as many", self.chain(2, 64, stamps[:100]), faster=False)


def quoted(path: Path) -> str:
    return json.dumps(str(path).replace("{", "{{").replace("}", "}}"), ensure_ascii=False)


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).absolute()

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parakeet", type=path, nargs="?", help="a folder with a Parakeet export: times the whole job")
    parser.add_argument("--ops", type=path, nargs="+", default=[], metavar="MODEL", help="times each op alone")
    parser.add_argument("--static", type=path, nargs=2, metavar=("MODEL", "SAMPLES.npz"), help="times int8-static")
    parser.add_argument("--gptq", type=path, nargs=3, metavar=("MODEL", "TOKENIZER", "TEXT"), help="times a rebuild")
    parser.add_argument("--scaling", action="store_true", help="times threads, and large made-up models and recipes")
    parser.add_argument("--runs", type=int, default=3, help="qbuild's figures are the median of this many runs")
    args = parser.parse_args()
    subprocess.run(["cargo", "build", "--quiet", "--release", "--bins", "--bench", "native"], cwd=ROOT, check=True)
    print("| Work | qbuild | Compared with | Ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as folder:
        bench = Benchmark(Path(folder), args.runs)
        if args.parakeet:
            bench.parakeet(args.parakeet)
        for model in args.ops:
            for op in OPS:
                bench.op(op, model, model.name)
        if args.static:
            bench.op("int8-static", args.static[0], args.static[0].name, args.static[1])
        if args.gptq:
            bench.gptq(*args.gptq)
        if args.scaling:
            bench.scaling()


if __name__ == "__main__":
    main()
