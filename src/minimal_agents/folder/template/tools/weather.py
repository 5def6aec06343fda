"""Weather data by Open-Meteo.com (CC BY 4.0), which needs no key for non-commercial use."""

import json
import os
from typing import Any
from urllib.parse import urlencode
from urllib.request import urlopen

from minimal_agents.tools import ToolError, tool

# WMO weather codes, each range under its highest code.
SKIES = {1: "clear", 2: "partly cloudy", 3: "overcast", 48: "fog", 57: "drizzle", 67: "rain"}
SKIES |= {77: "snow", 82: "rain showers", 86: "snow showers", 99: "thunderstorm"}


@tool(risk="read", outbound=True)
def get_weather(city: str) -> dict[str, Any]:
    """The current weather in a city.

    Args:
        city: The city's name alone, such as Oslo or 北京.
    """
    language = "en" if city.isascii() else "zh"
    places = ask("geocoding-api", "search", name=city, count=1, language=language).get("results")
    if not places:
        raise ToolError("not_found", f"No city is named {city}.", suggestion="Try it in English.")
    place = places[0]
    now = ask(
        "api",
        "forecast",
        latitude=place["latitude"],
        longitude=place["longitude"],
        current="temperature_2m,relative_humidity_2m,wind_speed_10m,weather_code",
    )["current"]
    return {
        "city": place["name"],
        "country": place.get("country"),
        "sky": next(sky for code, sky in SKIES.items() if now["weather_code"] <= code),
        "celsius": now["temperature_2m"],
        "humidity_percent": now["relative_humidity_2m"],
        "wind_kmh": now["wind_speed_10m"],
        "source": "Open-Meteo.com",
    }


def ask(host: str, path: str, **query: Any) -> Any:
    base = os.environ.get("OPEN_METEO_BASE_URL") or f"https://{host}.open-meteo.com"
    try:
        with urlopen(f"{base.rstrip('/')}/v1/{path}?{urlencode(query)}", timeout=10) as reply:
            return json.load(reply)
    except (OSError, ValueError) as error:
        raise ToolError(
            "execution_failed",
            f"The weather service at {base} gave no answer ({error}). Is the network up?",
            suggestion="Tell the user so. Do not guess the weather.",
        ) from None


TOOLS = [get_weather]
