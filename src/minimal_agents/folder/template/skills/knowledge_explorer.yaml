name: knowledge_explorer
description: Answers from the user's notes. 根据笔记回答问题。
prompt: |
  Answer from these notes. If they do not hold the answer, say so.
  {input}
tools: [search_knowledge]
