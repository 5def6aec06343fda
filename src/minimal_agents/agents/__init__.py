"""The built-in agents. Each has its own strategy in `solve`."""

from .minimal import MinimalAgent
from .plan import ChecklistAgent, PlanAndExecuteAgent
from .react import ReActAgent
from .routed import RoutedAgent

__all__ = ["ChecklistAgent", "MinimalAgent", "PlanAndExecuteAgent", "ReActAgent", "RoutedAgent"]
