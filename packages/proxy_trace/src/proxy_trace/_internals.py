"""What dtensor uses beyond the public interface: flat programs, for its captured steps."""

from proxy_trace._flat.arguments import Arguments as Arguments
from proxy_trace._flat.listeners import NEEDS_GRADIENTS as NEEDS_GRADIENTS
from proxy_trace._flat.passes import drop_unused as drop_unused
from proxy_trace._flat.passes import simplify as simplify
from proxy_trace._flat.program import Buffer as Buffer
from proxy_trace._flat.program import Effect as Effect
from proxy_trace._flat.program import Flat as Flat
from proxy_trace._flat.program import Sizes as Sizes
from proxy_trace._flat.program import Step as Step
from proxy_trace._flat.program import View as View
from proxy_trace._flat.recording import Recording as Recording
from proxy_trace._flat.source import runner_of as runner_of
from proxy_trace._flat.state import StateChangedError as StateChangedError
