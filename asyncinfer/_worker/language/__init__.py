"""The worker's support for language models: replies, their key-value caches, and sampling.

`conversations` takes each job and shares out the memory. `replies` follows one reply to its end,
and `passes` describes each pass through the model. `groups` lets several replies share a pass,
`pasts` stores their caches, and `chat` turns messages into tokens and tokens into text.
"""
