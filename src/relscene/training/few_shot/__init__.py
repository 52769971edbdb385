"""Few-shot training: fits ``inference.adapter`` to a data set, over an unchanged network.

``run`` is the entry point. ``samples`` runs the network once per image, ``fitting`` and
``regression`` fit the adapter, ``calibration`` sets its threshold, and ``report`` compares it with
the starting model.
"""
