"""Drawing on images, and plotting charts."""
