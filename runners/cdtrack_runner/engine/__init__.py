"""The method: tensors in, numbers out. The engine knows nothing of the database, of MLflow or of studies.

A **cell** is one unit of work. A cell of concepts asks how few concepts of one activation are enough to keep the
model's prediction. Read its way through the engine in this order:

1. `examples` turns text into batches of token ids, in three splits: train, calibration and test.
2. `subject.Subject` is one checkpoint reading those examples. It gives the activations at a `site.Site`, such as
   one layer's MLP output, and runs the rest of the model from changed activations (see `intervention`).
3. `decompose` fits the site's dictionary on train. The dictionary writes each activation as
   `codes @ atoms + offset`.
4. `run` does the remaining steps. It makes a `decoder.Decoder`, which turns a mask into the activations to put
   back.
5. `masks.fitting` fits the mask on calibration, to the loss of one of `masks.objectives`.
6. `evaluation.measures` measures the mask on test, beside controls such as the site's `ablations`.

The other two kinds of cell need no dictionary: `behaviour` scores a task in the unchanged model, and `circuits`
finds the heads and MLPs that carry a task.

Words:

- A **concept** is one direction of a dictionary. Its **atom** is that direction, and its **code** is its
  coefficient in one activation. It **fires** where its code is not zero.
- A **mask** has a **gate** between 0 (closed) and 1 (open) for each concept. Its **occupancy** is the mean gate.
- **Clean** means that nothing in the model is changed. `final` is the last block's output, p is the clean
  prediction, and q is a prediction from a changed activation.
- Examples come from **plain text**, where the whole prediction is to be kept, or from a **task**, whose prompts
  have right **answers** and often wrong ones, the **foils**. A prompt's **counterfactual** is a paired prompt,
  whose activations can be patched in.
- An example's **target** is the position whose prediction counts. By default the activation is changed and the
  prediction is measured there alone. **At all positions**, the activation is changed at every token.
- A **table** is a tensor with a **row** for each changed position, or for each measured position, of a split.
- **Variants** are different replacements for the same activation, which go through the model together.
- **The paper** is Bernas et al. (arXiv:2608.15323). Under **the paper's rule** a closed gate sets its code to zero.
  Under **a task's ablation** it sets the code to that of the mean activation, or of the counterfactual.
- The model's **head** is what follows its last block: the final norm and the unembedding. Attention heads are
  called heads too, where the subject is attention or circuits.

Shapes use n for examples, m for variants, d for the model's width, K for concepts, T for tokens and V for the
vocabulary. "The gradient by x", and a gradient named `by_x`, is the gradient with respect to x.
"""
