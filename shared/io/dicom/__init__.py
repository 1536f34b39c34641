"""DICOM images, Segmentation objects and RT Structure Sets."""
