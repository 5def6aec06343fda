"""Each file here lists its tools in TOOLS: functions, `Tool` objects or LangChain tools."""

from minimal_agents.tools.builtin import CalculatorTool

TOOLS = [CalculatorTool()]
