name: napari-gmm
display_name: napari-gmm
icon: napari_gmm_manifest:icon.svg
categories: [Segmentation, Image Processing, Measurement, IO]
contributions:
  commands:
    - id: napari-gmm.threshold
      title: Threshold
      python_name: napari_gmm._napari.widgets.segmentation_widgets:ThresholdWidget
    - id: napari-gmm.local_gmm
      title: Local GMM
      python_name: napari_gmm._napari.widgets.segmentation_widgets:LocalGmmWidget
    - id: napari-gmm.batch
      title: Batch
      python_name: napari_gmm._napari.widgets.batch_widget:BatchWidget
    - id: napari-gmm.read
      title: Open an image with its calibration
      python_name: napari_gmm._napari.layers.reader:get_reader
    - id: napari-gmm.write_labels
      title: Save labels with their calibration
      python_name: napari_gmm._napari.layers.writer:write_labels
    - id: napari-gmm.write_image
      title: Save an image with its calibration
      python_name: napari_gmm._napari.layers.writer:write_image
    - id: napari-gmm.open_page
      title: Open the unevenly lit page
      python_name: napari_gmm.samples:open_page
    - id: napari-gmm.open_small_target
      title: Open the small noisy target
      python_name: napari_gmm.samples:open_small_target
    - id: napari-gmm.open_shaded_volume
      title: Open the shaded three-class volume
      python_name: napari_gmm.samples:open_shaded_volume
    - id: napari-gmm.open_bleaching_movie
      title: Open the bleaching nuclei movie
      python_name: napari_gmm.samples:open_bleaching_movie
    - id: napari-gmm.open_histology
      title: Open the stained tissue
      python_name: napari_gmm.samples:open_histology

  widgets:
    - command: napari-gmm.threshold
      display_name: Threshold
      tabify: true
    - command: napari-gmm.local_gmm
      display_name: Local GMM
      tabify: true
    - command: napari-gmm.batch
      display_name: Batch

  readers:
    - command: napari-gmm.read
      accepts_directories: true
      # Zarr stores and DICOM series are directories, which napari matches by the flag above. The
      # pattern "*.zarr" would add only URLs. napari's own reader is as good for PNG and JPEG.
      filename_patterns:
        ["*.tif", "*.tiff", "*.btf", "*.tf8", "*.lsm", "*.stk", "*.svs", "*.ndpi", "*.qptiff",
         "*.nii", "*.nii.gz", "*.hdr", "*.hdr.gz", "*.zarr.zip",
         "*.czi", "*.nd2", "*.lif", "*.dcm", "*.dicom", "*.nrrd", "*.nhdr", "*.mha", "*.mhd",
         "*.mrc", "*.mrcs", "*.map", "*.rec", "*.mrc.gz", "*.map.gz", "*.h5", "*.hdf5", "*.ims",
         "*.mgz", "*.mgh"]

  writers:
    - command: napari-gmm.write_labels
      display_name: calibrated labels
      layer_types: [labels]
      # Not .tif or .tiff, which belong to napari's own writers.
      filename_extensions: [.ome.tif, .ome.tiff, .ome.zarr, .zarr, .nii.gz, .nii]
    - command: napari-gmm.write_image
      display_name: calibrated image
      layer_types: [image]
      filename_extensions: [.ome.tif, .ome.tiff, .ome.zarr, .zarr, .nii.gz, .nii]

  menus:
    napari/layers/segment:
      - command: napari-gmm.threshold
      - command: napari-gmm.local_gmm
      - command: napari-gmm.batch

  sample_data:
    - key: page
      display_name: Unevenly lit page
      command: napari-gmm.open_page
    - key: small_target
      display_name: Small noisy target
      command: napari-gmm.open_small_target
    - key: shaded_volume
      display_name: Shaded three-class volume
      command: napari-gmm.open_shaded_volume
    - key: bleaching_movie
      display_name: Bleaching nuclei movie
      command: napari-gmm.open_bleaching_movie
    - key: histology
      display_name: Stained tissue (RGB)
      command: napari-gmm.open_histology
