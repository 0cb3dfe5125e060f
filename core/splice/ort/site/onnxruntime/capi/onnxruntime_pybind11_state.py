from splice.ort import stand_in

globals().update(stand_in.contents(with_errors=True))
