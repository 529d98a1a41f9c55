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
  const processor = await library.AutoProcessor.from_pretrained(folder);
  inputs = await processor(Float32Array.from(samples, (sample) => sample / 32768));
} else if (given.endsWith(".png")) {
  const processor = await library.AutoProcessor.from_pretrained(folder);
  inputs = await processor(await library.RawImage.read(given));
} else if (tokenizer.chat_template) {
  const options = { add_generation_prompt: true, return_dict: true };
  inputs = tokenizer.apply_chat_template([{ role: "user", content: given }], options);
} else {
  inputs = tokenizer(given);
}
const likeliest = (scores) => scores.indexOf(Math.max(...scores));
const tokens = kind.endsWith("CTC")
  ? (await model(inputs)).logits.tolist().map((row) => row.map(likeliest))
  : await model.generate({ ...inputs, max_new_tokens: 24, do_sample: false });
const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
console.log(JSON.stringify(tokenizer.batch_decode(tokens, options)[0]));
