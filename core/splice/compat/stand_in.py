from splice.ort.stand_in import InferenceSession as InferenceSession  # Released pickles name this path.
