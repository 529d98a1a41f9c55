// Print what Transformers.js makes of a folder and an input.
import { readFileSync } from "node:fs";
import * as library from "@huggingface/transformers";

const [kind, folder, given] = process.argv.slice(2);
library.env.allowRemoteModels = false;
const model = await library[kind].from_pretrained(folder, { subfolder: "", dtype: "fp32" });
const tokenizer = await library.AutoTokenizer.from_pretrained(folder);
let inputs;
if (given.endsWith(".wav")) {
  const samples = new Int16Array(new Uint8Array(readFileSync(given).subarray(44)).buffer);
  const extractor = await library.AutoFeatureExtractor.from_pretrained(folder);
  inputs = await extractor(Float32Array.from(samples, (sample) => sample / 32768));
} else {
  inputs = tokenizer(given);
}
const tokens = await model.generate({ ...inputs, max_new_tokens: 24, do_sample: false });
const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
console.log(JSON.stringify(tokenizer.batch_decode(tokens, options)[0]));
