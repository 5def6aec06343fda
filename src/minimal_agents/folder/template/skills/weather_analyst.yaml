name: weather_analyst
description: Reports a city's current weather, with advice. 查天气并给出建议。
prompt: |
  Describe the weather from this data, and advise what to wear. If the lookup failed, say so.
  {input}
tools: [get_weather]
