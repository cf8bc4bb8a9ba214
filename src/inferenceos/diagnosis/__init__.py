"""Why a model is slow: evidence, rules, a local model's second opinion, and other programs."""
