// node run-models.mjs PACKAGES VERSION DEVICE JOBS.json
// Runs each job's model on its feeds, and writes the first output or the error to the job's result file.
import { readFileSync, readdirSync, writeFileSync } from "node:fs";
import { basename, dirname, join } from "node:path";

import { loadRuntime } from "./runtime.mjs";

const [packages, version, device, jobsFile] = process.argv.slice(2);
const ort = await loadRuntime(packages, version, device);

function tensorOf({ type, values, shape }) {
  return new ort.Tensor(type, type === "int64" ? values.map(BigInt) : values, shape);
}

function openSession(model) {
  const options = { executionProviders: [device], logSeverityLevel: 4 };
  if (device === "cpu") {
    return ort.InferenceSession.create(model, options);
  }
  const dataFiles = readdirSync(dirname(model)).filter((name) => name.startsWith(`${basename(model)}_data`));
  options.externalData = dataFiles.map((name) => ({ path: name, data: readFileSync(join(dirname(model), name)) }));
  return ort.InferenceSession.create(readFileSync(model), options);
}

async function run({ model, feeds }) {
  const session = await openSession(model);
  const outputs = await session.run(Object.fromEntries(feeds.map((feed) => [feed.name, tensorOf(feed)])));
  const values = Array.from(outputs[session.outputNames[0]].data, Number);
  await session.release();
  return { values };
}

for (const job of JSON.parse(readFileSync(jobsFile))) {
  const result = await run(job).catch((error) => ({ error: String(error?.message ?? error) }));
  writeFileSync(job.result, JSON.stringify(result));
  // A failure can leave the runtime unable to open another model.
  if (result.error) {
    break;
  }
}
// Dawn would keep the process alive.
process.exit(0);
