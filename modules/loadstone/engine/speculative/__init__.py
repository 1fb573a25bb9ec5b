"""Drafts a reply's next tokens, so that one step can check several.

Every token is still drawn from the model's own logits, with the random number that it would have had anyway. A draft
only decides whether the next row of logits is of use. So the output is that of plain decoding.
"""
