// node chat.mjs PACKAGES VERSION DEVICE FOLDER DTYPE QUESTION
// Has transformers.js answer one question with the model in a published folder, and prints the answer.
import { readFileSync } from "node:fs";
import { basename, dirname } from "node:path";

import { importFrom, loadRuntime } from "./runtime.mjs";

const [packages, version, device, folder, dtype, question] = process.argv.slice(2);
const options = { dtype };

if (device !== "cpu") {
  // Under Node the library would take the native runtime. This symbol is its way to be given another.
  const ort = await loadRuntime(packages, version, device);
  const create = (model, settings) => {
    const bytes = typeof model === "string" ? readFileSync(model) : model;
    return ort.InferenceSession.create(bytes, { ...settings, executionProviders: [device], logSeverityLevel: 4 });
  };
  globalThis[Symbol.for("onnxruntime")] = { ...ort, InferenceSession: { create } };
  options.device = "auto";
}

const { env, pipeline } = await importFrom(packages, "@huggingface/transformers/dist/transformers.node.mjs");
env.allowRemoteModels = false;
env.localModelPath = dirname(folder);

const generate = await pipeline("text-generation", basename(folder), options);
const [{ generated_text: chat }] = await generate([{ role: "user", content: question }], {
  max_new_tokens: 8,
  do_sample: false,
});
console.log(chat.at(-1).content);
// Dawn would keep the process alive.
process.exit(0);
