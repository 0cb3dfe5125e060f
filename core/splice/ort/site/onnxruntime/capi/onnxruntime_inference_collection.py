from splice.ort import stand_in

globals().update(stand_in.contents(), Session=stand_in.InferenceSession)
