"""The columns of a row of view parameters. docs/format.md describes each.

A preset stores only the leading columns that it uses. Boxes are (top, left, height, width) as
shares of the canvas or of the view.
"""

BOX = slice(0, 4)
FLIP = 4
GEOMETRY_WIDTH = 5

WARP = slice(5, 8)  # rotation in radians, horizontal shear, vertical shear
COLOUR = slice(8, 12)  # changes of brightness, contrast and saturation; hue in radians
SOLARIZE = 12
ERASE = slice(13, 17)
IMAGE_WIDTH = 17

PARTNER = 17  # the mix partner's slot minus the row's own; 0 for none
MIXUP = 18  # the partner's share of each pixel
CUTMIX = slice(19, 23)
PARTNER_IMAGE = slice(23, 23 + IMAGE_WIDTH)
MIXED_WIDTH = PARTNER_IMAGE.stop

# Partners come from the same run of this many slots, so that one read fetches both images.
MIX_GROUP = 64
