"""One reader for each label format.

`registry` lists the formats. A reader reports what its files state, as `AnnotationTable`s, and
`yolotf.data.validation` checks those against the images.
"""
