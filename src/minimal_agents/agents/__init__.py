"""Ways of working, one to a file."""

from .checklist import ChecklistAgent
from .minimal import MinimalAgent
from .plan import PlanAndExecuteAgent
from .react import ReActAgent
from .routed import RoutedAgent

__all__ = ["ChecklistAgent", "MinimalAgent", "PlanAndExecuteAgent", "ReActAgent", "RoutedAgent"]
