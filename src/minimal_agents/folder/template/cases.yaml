# `python agent.py --test` sends each input to the agent, with its real model.
# A case that needs an MCP server is skipped, unless you add --mcp.
# skill: the one that must be used. tools: those that must succeed. contains: text in the reply.
- input: 现在几点
  tools: [mcp_get_current_time]
- input: Calculate 37 * 12
  skill: math_tutor
  tools: [calculator]
  contains: ["444"]
- input: What do my notes say that MCP stands for?
  skill: knowledge_explorer
  tools: [search_knowledge]
  contains: [Model Context Protocol]
