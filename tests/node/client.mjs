// MQTT.js as a dashboard would use it: node client.mjs MODULES URL VERSION. It prints the topics that it gets for `#`.
import { createRequire } from "node:module";
import process from "node:process";

const [modules, url, version] = process.argv.slice(2);
const mqtt = createRequire(`${modules}/`)("mqtt");
const client = await mqtt.connectAsync(url, { protocolVersion: Number(version), properties: { topicAliasMaximum: 10 } });
client.on("message", (topic, payload) => {
  if (topic.startsWith("house/")) process.stdout.write(`${topic} ${payload}\n`);
  if (topic === "house/end") client.end();
});
await client.subscribeAsync(["#", "$SYS/#"], { qos: 2 });
for (const qos of [0, 1, 2]) await client.publishAsync("house/lamp", String(qos), { qos });
await client.publishAsync("house/end", "", { qos: 2 });
