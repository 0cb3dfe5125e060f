from splice.compat import stand_in

globals().update(stand_in.contents(with_errors=True))
