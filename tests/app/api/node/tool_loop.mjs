// Runs a tool loop and one more turn with the AI SDK, and prints what the application sees.
import { createOpenAI } from "@ai-sdk/openai";
import { createOpenAICompatible } from "@ai-sdk/openai-compatible";
import { generateText, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const [baseURL, api, how] = process.argv.slice(2);
const address = { baseURL, apiKey: "a" };
const settings = {
  responses: { model: createOpenAI(address)("m") },
  unstored: { model: createOpenAI(address)("m"), providerOptions: { openai: { store: false } } },
  chat: { model: createOpenAI(address).chat("m") },
  compatible: { model: createOpenAICompatible({ name: "sordino", ...address })("m") },
}[api];
const weather = tool({
  description: "Gives a city's weather.",
  inputSchema: z.object({ city: z.string() }),
  execute: async ({ city }) => `Sleet in ${city}`,
});

async function turn(messages) {
  const options = { ...settings, messages, tools: { weather }, stopWhen: stepCountIs(3) };
  if (how === "generateText") return generateText(options);
  const result = streamText(options);
  for await (const part of result.fullStream) {
    if (part.type === "error") throw part.error;
  }
  return result;
}

const question = { role: "user", content: "Weather in Oslo?" };
const first = await turn([question]);
const history = [question, ...(await first.response).messages];
const second = await turn([...history, { role: "user", content: "Thanks." }]);
const steps = [...(await first.steps), ...(await second.steps)].map((step) => ({
  text: step.text,
  reasoning: step.reasoningText ?? "",
  warnings: step.warnings,
}));
console.log(JSON.stringify(steps));
