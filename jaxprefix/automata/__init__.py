"""Weighted automata and the losses that sum over their paths: CTC, transducers, HMMs and LF-MMI."""

from jaxprefix.automata.acyclic import log_total
from jaxprefix.automata.arpa import read_arpa
from jaxprefix.automata.automaton import Automaton, stack
from jaxprefix.automata.best_path import viterbi
from jaxprefix.automata.ctc import ctc_loss
from jaxprefix.automata.ctc_alignment import ctc_align
from jaxprefix.automata.drawing import draw
from jaxprefix.automata.expected import entropy, expected_cost
from jaxprefix.automata.full_sum import forward_backward
from jaxprefix.automata.i6 import from_i6
from jaxprefix.automata.intersection import intersect, restrict
from jaxprefix.automata.k2 import read_k2
from jaxprefix.automata.lexicon import pronounce, read_lexicon
from jaxprefix.automata.lfmmi import lfmmi_loss
from jaxprefix.automata.ngrams import estimate_ngram
from jaxprefix.automata.openfst import read_openfst, read_symbols, write_openfst, write_symbols
from jaxprefix.automata.rnnt import rnnt_joiner_loss, rnnt_loss
from jaxprefix.automata.topologies import ctc_graph, hmm_graph
from jaxprefix.automata.tries import trie

__all__ = [
    "Automaton",
    "ctc_align",
    "ctc_graph",
    "ctc_loss",
    "draw",
    "entropy",
    "estimate_ngram",
    "expected_cost",
    "forward_backward",
    "from_i6",
    "hmm_graph",
    "intersect",
    "lfmmi_loss",
    "log_total",
    "pronounce",
    "read_arpa",
    "read_k2",
    "read_lexicon",
    "read_openfst",
    "read_symbols",
    "restrict",
    "rnnt_joiner_loss",
    "rnnt_loss",
    "stack",
    "trie",
    "viterbi",
    "write_openfst",
    "write_symbols",
]
