# Paths are relative to this folder. ${VAR} and ${VAR:-default} come from the environment.
name: assistant
system_prompt: You are a helpful assistant. Answer in the user's language.

# With no model here or in LLM_MODEL_ID, a small one runs on this machine.
# model: deepseek:deepseek-flash
# api_key: ${DEEPSEEK_API_KEY}

limits:
  max_turns: 20

permissions:
  mode: ask

# The agent has the tools in tools/, and the built-in ones that are named here.
# builtin_tools: [read_file, list_files, search]

# A message with one of these words goes straight to the skill.
skill_keywords:
  weather_analyst: ["天气", "气温", "下雨", "weather", "forecast"]
  math_tutor: ["计算", "算一下", "等于多少", "calculate", "compute"]
  knowledge_explorer: ["笔记", "知识库", "notes"]

mcp_servers:
  - name: local
    command: python3
    args: [mcp_server.py]
    transport: stdio
    # A message with one of these words calls the tool at once.
    route_keywords:
      get_current_time: ["几点", "现在时间", "what time"]
      count_chars: ["多少个字", "字数", "how many characters"]
      generate_uuid: ["uuid"]
