"""A Home Assistant core with only its MQTT integration, logged in as ROOST_URL says.

It prints all that it shows as one line of JSON with each change. It reads one service call a line, such as
["button", "press", {"entity_id": "button.pi1_ping"}], and stops at the end of its input. Warnings go to stderr.
"""

import asyncio
import json
import logging
import os
import sys
from pathlib import Path
from urllib.parse import unquote, urlsplit

from homeassistant import bootstrap, config_entries, core, core_config, loader
from homeassistant.helpers import device_registry, entity_registry
from homeassistant.setup import async_setup_component


def show(hass):
    # An entity that is registered but has no state yet is listed too, or a ghost could hide.
    states = dict.fromkeys(entity_registry.async_get(hass).entities, "unavailable")
    states |= {state.entity_id: state.state for state in hass.states.async_all()}
    attributes = {state.entity_id: dict(state.attributes) for state in hass.states.async_all()}
    registry = device_registry.async_get(hass)
    devices = sorted(
        device.name
        for entry in hass.config_entries.async_entries("mqtt")
        for device in device_registry.async_entries_for_config_entry(registry, entry.entry_id)
    )
    shown = {"states": states, "attributes": attributes, "devices": devices}
    print(json.dumps(shown, default=str), flush=True)


async def add_broker(hass):
    """Fills in the form that a user gets under "Add integration"."""
    url = urlsplit(os.environ["ROOST_URL"])
    form = await hass.config_entries.flow.async_init("mqtt", context={"source": "user"})
    answers = {
        "broker": url.hostname,
        "port": url.port,
        "username": url.username,
        "password": unquote(url.password),
        "other_settings": {"set_client_cert": False, "set_ca_cert": "off"},
    }
    result = await hass.config_entries.flow.async_configure(form["flow_id"], answers)
    assert result["type"] == "create_entry", result


async def main(config_dir):
    hass = core.HomeAssistant(config_dir)
    hass.config.skip_pip = True
    loader.async_setup(hass)
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    await core_config.async_process_ha_core_config(hass, {})
    # MQTT names these but works without them. The web server would listen, and look for a route to the internet.
    hass.config.components.update(["http", "file_upload"])

    for event in ["state_changed", "entity_registry_updated", "device_registry_updated"]:
        hass.bus.async_listen(event, core.callback(lambda _: show(hass)))
    assert await async_setup_component(hass, "mqtt", {})
    await hass.async_start()
    if not hass.config_entries.async_entries("mqtt"):
        await add_broker(hass)
    show(hass)

    while line := await asyncio.to_thread(sys.stdin.readline):
        await hass.services.async_call(*json.loads(line), blocking=True)
    await hass.async_stop()


logging.basicConfig(format="%(levelname)s %(name)s: %(message)s")
directory = Path(sys.argv[1]).absolute()
directory.mkdir(exist_ok=True)
(directory / "configuration.yaml").touch()
asyncio.run(main(str(directory)))
