"""Loading a model, and finding its blocks, sites and head.

Start with `families`, whose `Anatomy` says which module of a model is each site. `attention_heads` makes a site of
one attention head, `site_checks` checks that the modules are what we take them for, and `hooks` reads and replaces
their outputs. `head` goes from the last block's output to logits and KLs.

`loading` reads a model or a tokenizer from a folder, `tensors` checks its weights against its config, `adapters`
merges a LoRA adapter, `optional_kernels` keeps other packages' kernels out, and `placement` puts the weights on
their devices. `answers` is a helper process of `cdtrack enqueue`.
"""
