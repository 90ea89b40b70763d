// Gives the ONNX Runtime that one version of transformers.js uses for a device.
import { readFileSync } from "node:fs";
import { createRequire } from "node:module";
import { join } from "node:path";
import { pathToFileURL } from "node:url";

// The builds that each version loads in a browser, for both WASM and WebGPU.
const BROWSER_BUILDS = {
  3: { script: "ort.all.mjs", binary: "ort-wasm-simd-threaded.jsep.wasm" },
  4: { script: "ort.webgpu.mjs", binary: "ort-wasm-simd-threaded.asyncify.wasm" },
};

export function importFrom(packages, path) {
  return import(pathToFileURL(join(packages, "node_modules", path)));
}

// Browsers upload from a view of shared memory, and Dawn's binding for Node refuses one.
function copyBeforeUploads(queue) {
  const writeBuffer = queue.writeBuffer;
  queue.writeBuffer = function (buffer, offset, data, ...range) {
    const isShared = data.buffer instanceof SharedArrayBuffer;
    return writeBuffer.call(this, buffer, offset, isShared ? data.slice() : data, ...range);
  };
}

export async function loadRuntime(packages, version, device) {
  if (device === "cpu") {
    return createRequire(join(packages, "package.json"))("onnxruntime-node");
  }
  if (device === "webgpu") {
    const dawn = await importFrom(packages, "webgpu/index.js");
    Object.assign(globalThis, dawn.globals);
    copyBeforeUploads(dawn.globals.GPUQueue.prototype);
    Object.defineProperty(globalThis, "navigator", { value: { gpu: dawn.create([]) }, configurable: true });
  }
  const { script, binary } = BROWSER_BUILDS[version];
  const folder = join(packages, "node_modules/onnxruntime-web/dist/");
  const ort = await importFrom(packages, `onnxruntime-web/dist/${script}`);
  ort.env.wasm.wasmBinary = readFileSync(join(folder, binary));
  ort.env.wasm.wasmPaths = pathToFileURL(folder).href;
  ort.env.wasm.numThreads = 1;
  ort.env.logLevel = "fatal";
  return ort;
}
