"""Sends itself a message of many WebSocket frames at each QoS."""

import os
import queue
import sys

import paho.mqtt.client as mqtt

version, host, port, name, password, *ca = sys.argv[1:]
events: queue.Queue[object] = queue.Queue()

client = mqtt.Client(protocol=int(version), transport="websockets")
client.username_pw_set(name, password)
if ca:
    client.tls_set(ca[0])
client.on_subscribe = lambda *_: events.put("subscribed")
client.on_message = lambda _client, _data, got: events.put((got.qos, got.payload))
client.connect(host, int(port))
client.subscribe("house/#", qos=2)
client.loop_start()
assert events.get(timeout=50) == "subscribed"
for qos in range(3):
    payload = os.urandom(150_000)
    client.publish("house/a", payload, qos=qos)
    assert events.get(timeout=50) == (qos, payload)
print("QoS 0, 1 and 2 came back whole")
