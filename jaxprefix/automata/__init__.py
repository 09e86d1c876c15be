from jaxprefix.automata.automaton import Automaton, stack
from jaxprefix.automata.ctc import ctc_loss
from jaxprefix.automata.full_sum import forward_backward
from jaxprefix.automata.openfst import read_openfst
from jaxprefix.automata.topologies import ctc_graph, hmm_graph
